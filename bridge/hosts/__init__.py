"""Private. One save by many processes: their channel, their rendezvous, and who holds and who writes what.

Process 0 leads, and the others speak only to it. These are the rounds, under the names that the log gives them:

1. roll call: each process says what it was asked to save, and shows that it is still waiting (`rendezvous`).
2. agreement: the leader has found the calls to be one save (`save_identity`). Only now may a background save return.
3. shards: all learn who holds which shard (`shard_owners`).
4. replicas: those that hold the same shard compare its checksum.
5. output: all have applied the rules and the template, and compare the results' names and shapes.
6. task size: all take the smallest that any budget allows.
7. shares: all have worked out who writes what (`write_shares`), and compare. Only in a `SplitFormat`.
8. draft: the leader has staged the checkpoint, and says where.
9. written: each has run its tasks, and says where the bytes went.
10. committed: the leader has published the checkpoint.

Between 4 and 8, "relay folder" and "relay" move shards to a process that must read them (`shard_relay`). An error in
any round takes the place of that process's next message, and the leader passes it on.

Workers that mirror each other need only the last round (`mirrored_save`).
"""

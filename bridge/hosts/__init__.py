"""Private. One save by many processes: their channel, their rendezvous, and who holds and who writes what."""

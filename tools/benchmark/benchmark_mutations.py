"""The mutation study of the check: how many planted mistakes it catches and explains, and its false alarms."""

import os
import re
import sys
from pathlib import Path


def main() -> None:
    os.environ |= {"TF_CPP_MIN_LOG_LEVEL": "3", "JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    sys.path.append(str(Path(__file__).resolve().parents[2]))
    from tests.migration.mutation_study import TWINS, checked, outcome

    print("\nMistakes planted in twin models")
    alarms, caught, named = [], [], []
    for name, twins in TWINS.items():
        for spelling in ("", *twins.spellings):
            alarms.append(not checked(name, spelling).ok)
            if alarms[-1]:
                print(f"  false alarm: {name} {spelling}")
        for mistake, expected in twins.mistakes.items():
            found = outcome(name, mistake)
            caught.append(found.is_caught)
            if expected.is_plain:
                named.append(found.is_named)
            if not found.is_named:
                print(f"  {'not explained' if found.is_caught else 'missed'}: {name}, {mistake}", flush=True)
    print(f"  caught {sum(caught)} of {len(caught)} mistakes in {len(TWINS)} architectures")
    print(f"  named the cause of {sum(named)} of the {len(named)} that show on the traced input in float32")
    print(f"  false alarms on {sum(alarms)} of {len(alarms)} right ports")
    training()


def training() -> None:
    from tests.migration.training_mistakes import MISTAKES, RIGHT, checked

    print("\nMistakes planted in training steps")
    checks = {name: checked(name) for name in (*MISTAKES, *RIGHT)}
    caught = [name for name in MISTAKES if not checks[name].ok]
    named = [name for name in caught if re.search(MISTAKES[name], str(checks[name]))]
    alarms = [name for name in RIGHT if not checks[name].ok]
    for name in MISTAKES:
        if name not in named:
            print(f"  {'not explained' if name in caught else 'missed'}: {name}")
    print(f"  caught {len(caught)} of {len(MISTAKES)} mistakes, and named the cause of {len(named)}")
    print(f"  false alarms on {len(alarms)} of {len(RIGHT)} right steps {', '.join(alarms)}")


if __name__ == "__main__":
    main()

"""Give verl an algorithm. Run this file to print the overrides that select it.

Every Ray worker must import it: name it in VERL_USE_EXTERNAL_MODULES, in the workers' environment.
"""

import polgrad
from polgrad.integrations.verl import register

overrides = register("polgrad_quatro", polgrad.algorithm("quatro", delta=0.01))

if __name__ == "__main__":
    print(*overrides)

"""shmtensor beside its peers, on the same work. Run it with `scripts/compare`.

    __main__            arguments, the model's download, and the clean-up
      run               in a namespace: takes turns, and writes the table and the chart
        publisher       one for each contestant, so that a crash or a hang ends only that one
          its server    if it has one
          worker        1 to 8 of them

Only publishers and workers import torch or a peer.
"""

"""`shmtensor-ctl inspect`: find the target, make one report of it, and show that in any form."""

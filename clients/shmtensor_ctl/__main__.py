from shmtensor_ctl.cli import main

main()

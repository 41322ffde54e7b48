from shmtensord.cli import main

main()

from millscan.cli import main

main()

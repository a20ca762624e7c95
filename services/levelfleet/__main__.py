from levelfleet.cli import main

main()

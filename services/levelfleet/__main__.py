from levelfleet.client.cli import main

main()

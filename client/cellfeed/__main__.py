from cellfeed._cli import main

main()

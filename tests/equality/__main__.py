from equality.compare import main

main()

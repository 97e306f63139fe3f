from stepline.operators.cli import main

main()

from mlx_driver.cli import main

main()

from rl_rewards.cli.main import main

main()

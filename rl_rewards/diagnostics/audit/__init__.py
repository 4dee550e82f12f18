"""Trying to cheat a reward, and measuring it, before training.

The modules follow the order of the work:

1. `problems` samples the input's prompts.
2. `replies` writes a right answer, a wrong answer and the cheats for each prompt.
3. `trials` has the reward score those replies and the user's own completions.
4. `cheat_results` and `measures` turn the scores into figures.
5. `findings` decides which figures should stop a launch.
6. `result` and `page` put the result together and show it.
"""

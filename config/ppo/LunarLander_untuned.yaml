# PPO with every default, which does not land. `rltrain tune` starts from here. Needs gymnasium[box2d].
behaviors:
  LunarLander:
    trainer_type: ppo
    max_steps: 400000
env_settings:
  env_path: gym:LunarLander-v3
  num_envs: 16
tuning:
  trials: 16
  steps: 200000
  finalists: 1
  seeds: 1

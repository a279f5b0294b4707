# Plain PPO never finds the reward. The files beside this one add a way to.
behaviors:
  Corridor:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 512
      learning_rate: 2.0e-3
      beta: 0.01
      num_epoch: 3
    network_settings:
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.97
        strength: 1.0
    max_steps: 40000
    summary_freq: 4000
env_settings:
  env_path: gym:rltrain_mocks:Corridor-v0
  num_envs: 16

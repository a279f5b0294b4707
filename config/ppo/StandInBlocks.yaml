# The stand-in player's blocks scene, with the hyperparameters that Unity uses for PushBlock.
behaviors:
  Blocks:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 2048
      learning_rate: 3.0e-4
      learning_rate_schedule: linear
      beta: 0.01
    network_settings:
      hidden_units: 256
      num_layers: 2
    max_steps: 2000000
    time_horizon: 64
    summary_freq: 60000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - blocks

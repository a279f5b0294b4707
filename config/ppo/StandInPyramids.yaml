# The stand-in player's pyramids scene, with the hyperparameters that Unity uses for Pyramids.
behaviors:
  Pyramids:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 2048
      learning_rate: 3.0e-4
      learning_rate_schedule: linear
      beta: 0.01
    network_settings:
      hidden_units: 512
      num_layers: 2
    reward_signals:
      extrinsic:
        gamma: 0.99
      curiosity:
        strength: 0.02
        gamma: 0.99
        learning_rate: 3.0e-4
        network_settings:
          hidden_units: 256
    max_steps: 10000000
    time_horizon: 128
    summary_freq: 30000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - pyramids

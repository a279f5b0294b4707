behaviors:
  Pendulum:
    trainer_type: a2s
    hyperparameters:
      batch_size: 256
      buffer_size: 2048
      learning_rate: 3.0e-3
      lambd: 0.9
      num_epoch: 10
      number_of_suggestions: 5
      suggestion_weight: 0.02
      action_std: fixed
      initial_std: 1.5
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 0.1
    max_steps: 110000
    summary_freq: 11000
    time_horizon: 100
env_settings:
  env_path: gym:Pendulum-v1
  num_envs: 16

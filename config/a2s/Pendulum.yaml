behaviors:
  Pendulum:
    trainer_type: a2s
    hyperparameters:
      batch_size: 64
      buffer_size: 1024
      learning_rate: 2.0e-3
      lambd: 0.9
      number_of_suggestions: 5
      action_std: fixed
      initial_std: 2.0
      max_grad_norm: 1.0
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.95
        strength: 0.1
    max_steps: 250000
    summary_freq: 25000
    time_horizon: 64
env_settings:
  env_path: gym:Pendulum-v1
  num_envs: 16

behaviors:
  Pendulum:
    trainer_type: sac
    hyperparameters:
      batch_size: 256
      buffer_size: 50000
      buffer_init_steps: 500
      learning_rate: 1.0e-3
      steps_per_update: 2
    network_settings:
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
    max_steps: 15000
    summary_freq: 1500
env_settings:
  env_path: gym:Pendulum-v1
  num_envs: 2

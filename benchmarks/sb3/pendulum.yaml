behaviors:
  Pendulum:
    trainer_type: sac
    hyperparameters:
      batch_size: 256
      buffer_init_steps: 256
      learning_rate: 1.0e-3
    network_settings:
      hidden_units: 64
    max_steps: 13000
    summary_freq: 1000
env_settings:
  env_path: gym:Pendulum-v1

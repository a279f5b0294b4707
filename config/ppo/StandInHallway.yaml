# The stand-in player's hallway scene, with the hyperparameters that Unity uses for Hallway.
behaviors:
  Hallway:
    trainer_type: ppo
    hyperparameters:
      batch_size: 128
      buffer_size: 1024
      learning_rate: 3.0e-4
      learning_rate_schedule: linear
      beta: 0.03
    network_settings:
      hidden_units: 128
      num_layers: 2
      memory:
        sequence_length: 64
        memory_size: 128
    max_steps: 10000000
    time_horizon: 64
    summary_freq: 10000
env_settings:
  env_path: rltrain-standin
  env_args:
  - --scene
  - hallway

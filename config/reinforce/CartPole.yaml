behaviors:
  CartPole:
    trainer_type: reinforce
    hyperparameters:
      batch_size: 2000
      min_episodes: 8
      learning_rate: 0.01
    network_settings:
      normalize: true
      hidden_units: 64
    reward_signals:
      extrinsic:
        gamma: 0.99
        strength: 1.0
    max_steps: 150000
    summary_freq: 15000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 16

# Curiosity is the only reward. As an episode's end stops it, the agent learns to go on.
behaviors:
  CartPole:
    trainer_type: a3c
    hyperparameters:
      batch_size: 64
      learning_rate: 1.0e-3
      beta: 1.0e-3
      max_grad_norm: 0.5
    network_settings:
      normalize: true
      hidden_units: 64
      memory:
        cell: gru
        memory_size: 32
        sequence_length: 16
    reward_signals:
      curiosity:
        use_terminal_states: true
        normalize: true
        strength: 0.1
        network_settings:
          hidden_units: 32
    max_steps: 20000
    summary_freq: 2000
env_settings:
  env_path: gym:CartPole-v1
  num_envs: 2

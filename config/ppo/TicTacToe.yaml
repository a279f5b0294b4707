behaviors:
  Player:
    trainer_type: ppo
    hyperparameters:
      batch_size: 256
      buffer_size: 1024
      learning_rate: 2.0e-3
      beta: 0.08
      num_epoch: 5
    network_settings:
      hidden_units: 128
    reward_signals:
      extrinsic:
        gamma: 0.97
        strength: 1.0
    max_steps: 80000
    summary_freq: 8000
    self_play:
      save_steps: 4000
      team_change: 2000
      swap_steps: 500
      window: 30
      play_against_latest_model_ratio: 0.3
env_settings:
  env_path: pettingzoo:pettingzoo.classic.tictactoe_v3
  num_envs: 32
  agents:
    player_1:
      team: 0
    player_2:
      team: 1

"""Facts about the games, kept here so that checking a spec loads no simulator."""

FRAME_SHAPE = (84, 84, 1)

# The ROMs that ale-py bundles, less the four that have no one-player game.
# With each, the size of its minimal set of actions.
ATARI_GAMES = {
    "adventure": 18, "air_raid": 6, "alien": 18, "amidar": 10, "assault": 7, "asterix": 9,
    "asteroids": 14, "atlantis": 4, "atlantis2": 4, "backgammon": 3, "bank_heist": 18,
    "basic_math": 6, "battle_zone": 18, "beam_rider": 9, "berzerk": 18, "blackjack": 4,
    "bowling": 6, "boxing": 18, "breakout": 4, "carnival": 6, "casino": 4, "centipede": 18,
    "chopper_command": 18, "crazy_climber": 9, "crossbow": 18, "darkchambers": 18, "defender": 18,
    "demon_attack": 6, "donkey_kong": 18, "double_dunk": 18, "earthworld": 18,
    "elevator_action": 18, "enduro": 9, "entombed": 18, "et": 18, "fishing_derby": 18,
    "flag_capture": 18, "freeway": 3, "frogger": 5, "frostbite": 18, "galaxian": 6, "gopher": 8,
    "gravitar": 18, "hangman": 18, "haunted_house": 18, "hero": 18, "human_cannonball": 18,
    "ice_hockey": 18, "jamesbond": 18, "journey_escape": 16, "kaboom": 4, "kangaroo": 18,
    "keystone_kapers": 14, "king_kong": 6, "klax": 18, "koolaid": 9, "krull": 18,
    "kung_fu_master": 14, "laser_gates": 18, "lost_luggage": 9, "mario_bros": 18,
    "miniature_golf": 18, "montezuma_revenge": 18, "mr_do": 10, "ms_pacman": 9, "name_this_game": 6,
    "othello": 10, "pacman": 5, "phoenix": 8, "pitfall": 18, "pitfall2": 18, "pong": 6, "pooyan": 6,
    "private_eye": 18, "qbert": 6, "riverraid": 18, "road_runner": 18, "robotank": 18,
    "seaquest": 18, "sir_lancelot": 6, "skiing": 3, "solaris": 18, "space_invaders": 6,
    "space_war": 18, "star_gunner": 18, "superman": 18, "surround": 5, "tennis": 18, "tetris": 5,
    "tic_tac_toe_3d": 10, "time_pilot": 10, "trondead": 18, "turmoil": 12, "tutankham": 8,
    "up_n_down": 6, "venture": 18, "video_checkers": 5, "video_chess": 10, "video_cube": 18,
    "video_pinball": 9, "wizard_of_wor": 10, "word_zapper": 18, "yars_revenge": 18, "zaxxon": 18,
}  # fmt: skip
# In the other games, the full set has 18.
FULL_ACTIONS = {"lost_luggage": 9, "skiing": 9}

# Random and human play with up to 30 no-op starts, as in google-deepmind/dqn_zoo.
SCORE_RANGES = {
    "alien": (227.8, 7127.7), "amidar": (5.8, 1719.5), "assault": (222.4, 742.0),
    "asterix": (210.0, 8503.3), "asteroids": (719.1, 47388.7), "atlantis": (12850.0, 29028.1),
    "bank_heist": (14.2, 753.1), "battle_zone": (2360.0, 37187.5), "beam_rider": (363.9, 16926.5),
    "berzerk": (123.7, 2630.4), "bowling": (23.1, 160.7), "boxing": (0.1, 12.1),
    "breakout": (1.7, 30.5), "centipede": (2090.9, 12017.0), "chopper_command": (811.0, 7387.8),
    "crazy_climber": (10780.5, 35829.4), "defender": (2874.5, 18688.9),
    "demon_attack": (152.1, 1971.0), "double_dunk": (-18.6, -16.4), "enduro": (0.0, 860.5),
    "fishing_derby": (-91.7, -38.7), "freeway": (0.0, 29.6), "frostbite": (65.2, 4334.7),
    "gopher": (257.6, 2412.5), "gravitar": (173.0, 3351.4), "hero": (1027.0, 30826.4),
    "ice_hockey": (-11.2, 0.9), "jamesbond": (29.0, 302.8), "kangaroo": (52.0, 3035.0),
    "krull": (1598.0, 2665.5), "kung_fu_master": (258.5, 22736.3),
    "montezuma_revenge": (0.0, 4753.3), "ms_pacman": (307.3, 6951.6),
    "name_this_game": (2292.3, 8049.0), "phoenix": (761.4, 7242.6), "pitfall": (-229.4, 6463.7),
    "pong": (-20.7, 14.6), "private_eye": (24.9, 69571.3), "qbert": (163.9, 13455.0),
    "riverraid": (1338.5, 17118.0), "road_runner": (11.5, 7845.0), "robotank": (2.2, 11.9),
    "seaquest": (68.4, 42054.7), "skiing": (-17098.1, -4336.9), "solaris": (1236.3, 12326.7),
    "space_invaders": (148.0, 1668.7), "star_gunner": (664.0, 10250.0), "surround": (-10.0, 6.5),
    "tennis": (-23.8, -8.3), "time_pilot": (3568.0, 5229.2), "tutankham": (11.4, 167.6),
    "up_n_down": (533.4, 11693.2), "venture": (0.0, 1187.5), "video_pinball": (16256.9, 17667.9),
    "wizard_of_wor": (563.5, 4756.5), "yars_revenge": (3092.9, 54576.9), "zaxxon": (32.5, 9173.3),
}  # fmt: skip

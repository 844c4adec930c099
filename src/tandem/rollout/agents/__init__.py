"""Multi-turn episodes. An agent plays one `LiveEpisode`; tools and environments are agents that Tandem provides."""

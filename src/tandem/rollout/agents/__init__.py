"""Multi-turn episodes. An agent plays one `Episode`; tools and environments are agents that Tandem provides."""

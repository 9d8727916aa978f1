"""What both engines share: the contract that they implement, and the envelope of a state."""

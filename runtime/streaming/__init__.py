"""Running a mixture of experts with only its dense weights, and a cache of experts, in memory."""

#: The beats' clocks run this much faster than the store's, so a crontab's minute takes 4 s.
SPEED = 15
#: Where they start, in Unix time: 20 s before a full hour.
START = 1_933_200_000 - 20
#: In real seconds, as intervals are measured by the store's clock.
TTL = 1.5
INTERVAL = 2.0
STEPS = ("acquired", "recorded", "published", "confirmed")

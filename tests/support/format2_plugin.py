"""The plugin model in tests/fixtures/format-2-*. The fixtures store its module name, class name and JSON layout."""

from collections import Counter


class Successors:
    """Scores an item by its global count plus the user's count of transitions to it from their previous item."""

    def __init__(self):
        self.item_counts = Counter()
        self.transition_counts = {}

    def learn(self, moment, item):
        self.item_counts[item] += 1
        if moment.history:
            counts = self.transition_counts.setdefault(moment.user, {}).setdefault(moment.history[0], {})
            counts[item] = counts.get(item, 0) + 1

    def scores(self, moment):
        previous_item = moment.history[0] if moment.history else ""
        if previous_item == "plugin-failure":
            raise ValueError("previous_item is 'plugin-failure', which makes the prediction degraded")
        counts = self.transition_counts.get(moment.user, {}).get(previous_item, {})
        return {item: count / 1000 + counts.get(item, 0) for item, count in self.item_counts.items()}

    def forget(self, user):
        self.transition_counts.pop(user, None)

    def dump(self):
        return dict(self.item_counts)

    def load(self, data):
        self.item_counts = Counter(data)

    def dump_user(self, user):
        return self.transition_counts.get(user, {})

    def load_user(self, user, data):
        self.transition_counts[user] = data

"""A seeded run with every fault at once. `python -m tests.consensus.chaos 0 2000` runs many."""

import sys

from raftsched.consensus import EntryKind, Membership
from tests.consensus.rig import A, B, C, D, E, Group


class Chaos:
    def __init__(self, seed):
        voters = (A, B, C, D, E)[: (3, 5, 3, 1, 2)[seed % 5]]
        self.group = Group(voters, seed, in_batches=seed % 3 > 0)
        self.random = self.group.random
        self.checkpoints = []
        self.proposals = 0
        self.installs = 0

    def run(self, actions=2000):
        group = self.group
        for member in A, B, C, D, E:
            if member not in group.hosts:
                group.add_host(member)
        group.delay_syncs(*group.hosts)
        ordinary = {self.deliver: 50, self.sync: 25, self.pass_time: 10, self.serve: 12}
        faults = [self.crash, self.partition, self.garble, self.hasten]
        # Each seed has a climate of its own, so that some runs are calm and some are stormy.
        weights = ordinary | {fault: self.random.choice((0.1, 0.5, 2)) for fault in faults}
        weights |= {
            action: self.random.choice((0.5, 4)) for action in (self.reconfigure, self.trim)
        }
        weights |= {self.recover: 2, self.move_checkpoint: 3}
        for action in self.random.choices(list(weights), list(weights.values()), k=actions):
            if group.running:
                action(self.random.choice(group.running))
            else:
                self.recover(None)
        self.converge()
        return self

    def deliver(self, receiver):
        for sender in self.group.hosts:
            if waiting := len(self.group.links[sender, receiver]):
                self.group.deliver(sender, receiver, self.random.randint(1, waiting))

    def sync(self, member):
        if waiting := len(self.group.hosts[member].disk.unsynced):
            self.group.sync(member, self.random.choice((1, waiting)))

    def pass_time(self, _):
        self.group.now += self.random.choices((0.02, 0.1, 1.5), (30, 20, 1))[0]
        for member in self.group.running:
            self.group[member].beat()
            self.group.step(member)

    def serve(self, _):
        for member in self.group.running:
            if self.group[member].is_leader and self.random.random() < 0.4:
                self.group.read(member)
            elif self.group[member].accepts_proposals:
                self.proposals += 1
                self.group[member].propose(b"%d" % self.proposals)
            if self.random.random() < 0.8:
                self.group.step(member)

    def crash(self, member):
        group = self.group
        member = self.random.choice((member, group.leader or member))
        disk = group.hosts[member].disk
        for _ in range(self.random.randint(0, len(disk.unsynced))):
            disk.sync_one()
        if self.random.random() < 0.3:
            group.flush(member)
        group.crash(member)
        for other in group.running:
            if self.random.random() < 0.8:
                group[other].suspect(member)

    def recover(self, _):
        if self.random.random() < 0.4:
            self.group.heal()
        for member, host in self.group.hosts.items():
            if host.replica is None and self.random.random() < 0.7:
                self.group.start(member)

    def partition(self, member):
        others = [other for other in self.group.hosts if other != member]
        if self.random.random() < 0.5:
            self.group.isolate(self.group.leader or member, *others[: self.random.randint(0, 1)])
        else:
            self.group.cuts.add((member, self.random.choice(others)))

    def garble(self, receiver):
        """Lose and reorder what is on a link, and repeat messages from any time in the past."""
        group = self.group
        link = group.links[self.random.choice(list(group.hosts)), receiver]
        self.random.shuffle(link)
        if link:
            link.pop()
        for sender, to, message in self.random.sample(group.sent, min(len(group.sent), 8)):
            if to in group.running:
                group.links[sender, to].append(message)

    def hasten(self, member):
        group = self.group
        if group.leader and self.random.random() < 0.3:
            group[group.leader].transfer_to(member)
            return
        for other in group.running:
            if group[other].leader and self.random.random() < 0.7:
                group[other].suspect(group[other].leader)
        group[member].campaign_soon()
        group.step(member)

    def reconfigure(self, subject):
        for member in self.group.running:
            now = self.group[member].membership
            voters, learners = set(now.voters) - {subject}, set(now.learners) - {subject}
            self.random.choice((voters, voters, learners, set())).add(subject)
            self.group[member].change_membership(Membership(tuple(voters), tuple(learners)))
            self.group.step(member)

    def trim(self, member):
        self.group.trim(self.group.leader or member, self.random.choice((0, 20)))
        self.group.trim(member, self.random.choice((0, 20)))

    def move_checkpoint(self, _):
        """Checkpoints arrive late, out of order, and more than once."""
        group = self.group
        for member in group.running:
            for peer in group[member].needs_checkpoint():
                self.checkpoints.append((peer, group.checkpoint(member)))
        for peer, checkpoint in self.checkpoints[-2:] + self.random.sample(
            self.checkpoints, min(len(self.checkpoints), 1)
        ):
            if peer in group.running:
                self.installs += group.install(peer, checkpoint)

    def converge(self):
        """With the faults over, all members must come to hold everything ever applied."""
        group = self.group
        group.heal()
        for member, host in group.hosts.items():
            if host.replica is None:
                group.start(member)
        group.resume_syncs(*group.hosts)
        for _ in range(60):
            group.run(0.3)
            leader = group.leader
            if leader is None or not group[leader].accepts_proposals:
                continue
            for peer in group[leader].needs_checkpoint():
                group.install(peer, group.checkpoint(leader))
            expected = [
                bytes(entry.data)
                for _, entry in sorted(group.history.items())
                if entry.kind == EntryKind.DATA
            ]
            membership = group[leader].membership
            if b"end" not in expected:
                group.propose(leader, b"end")
            elif all(group.values(m) == expected for m in membership.voters + membership.learners):
                return
        raise AssertionError("the group did not converge")


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        try:
            Chaos(seed).run()
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise

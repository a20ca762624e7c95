"""What a worker does for a task that trains, as an actor and as a learner."""

from contextlib import closing
from functools import partial

from levelfleet.actor.actor import Actor
from levelfleet.actor.stream import ActorStream
from levelfleet.learner.exchange import Exchange
from levelfleet.learner.learner import Learner
from levelfleet.learner.server import UnrollServer
from levelfleet.reports import Ending
from levelfleet.settings import Settings
from levelfleet.transport.rpc import host_of, open_channel
from levelfleet.transport.v1.unrolls_pb2 import Hello
from levelfleet.transport.weights import WeightPublisher, open_slot
from levelfleet.versions import env_build
from levelfleet.worker.worker import Duty, Worker


class ActorWorker(Worker):
    def train(self, duty: Duty) -> None:
        orders, task = duty.orders, duty.task()
        hello = Hello(
            task=orders.attempt.task,
            attempt=orders.attempt.number,
            actor=self.name,
            env_build=env_build(task.spec.env.family),
        )
        weights = open_slot(orders.weights_url, orders.weights_key)
        actor, warn = Actor(task, duty.check_stop), partial(duty.link.log, "warning")
        patience = 2 * self.settings.worker_timeout  # a dead learner is noticed well before that
        stream = ActorStream(actor, hello, weights, duty.check_stop, warn, patience)
        # Learners come and go at any address, so they show the coordinator's certificate.
        name = host_of(self.coordinator)
        with open_channel(orders.learner_address, self.credentials, server_name=name) as channel:
            duty.on_change(lambda: channel.close() if duty.abandoned else None)
            stream.serve(channel, self.credentials)


class LearnerWorker(Worker):
    def __init__(self, name: str, host: str, coordinator: str, settings: Settings) -> None:
        super().__init__(name, host, coordinator, settings)
        self._server = UnrollServer(host, self.credentials)
        self.address = self._server.address

    def train(self, duty: Duty) -> Ending:
        orders, task = duty.orders, duty.task()
        stalled = False

        def while_waiting(seconds: float) -> None:
            nonlocal stalled
            duty.check_stop()
            was_stalled, stalled = stalled, seconds >= self.settings.stall_notice
            if stalled and not was_stalled:
                message = f"no actor has sent the learner anything for {seconds:.0f} s"
                duty.link.log("warning", message, waiting=True)

        slot = open_slot(orders.weights_url, orders.weights_key)
        with closing(WeightPublisher(slot, duty.link.log)) as publisher:
            exchange = Exchange(task, publisher.publish, while_waiting)
            duty.on_change(lambda: exchange.set_roster(duty.orders.roster))
            warn = partial(duty.link.log, "warning")
            with self._server.serving(orders.attempt.task, exchange, warn):
                return Learner(
                    task,
                    exchange,
                    duty.link,
                    duty.check_stop,
                    device=orders.device,
                    threads=orders.threads,
                ).run()

"""What a worker does for a task that trains, as an actor and as a learner."""

from contextlib import ExitStack, closing, suppress
from functools import partial
from importlib import import_module

from levelfleet.core.errors import BadInput
from levelfleet.core.records import Ending
from levelfleet.core.settings import Settings
from levelfleet.spec.envs import resolve_env
from levelfleet.training.actor.actor import Actor
from levelfleet.training.learner.learner import Learner
from levelfleet.training.learner.trainer import Trainer
from levelfleet.training.task import Task
from levelfleet.transport.rendezvous import Rendezvous
from levelfleet.transport.rpc import host_of, open_channel
from levelfleet.transport.v1.unrolls_pb2 import Hello
from levelfleet.transport.weights import WeightPublisher, open_slot
from levelfleet.worker.actor.stream import ActorStream
from levelfleet.worker.learner.exchange import Exchange
from levelfleet.worker.learner.inference import InferenceServer, offers_inference
from levelfleet.worker.learner.server import UnrollServer
from levelfleet.worker.learner.team import DistributedGroup, TeamTrainer
from levelfleet.worker.worker import Assignment, Worker


class ActorWorker(Worker):
    def warm_up(self, env_id: str) -> None:
        with suppress(BadInput):  # the id may be known to users' code alone
            resolve_env(env_id or "procgen/maze").preload()  # its images serve 11 of the 16 games

    def train(self, assignment: Assignment) -> None:
        orders, task = assignment.orders, Task.of(assignment.order)
        task.spec.env.preload()  # while the learner, too, gets ready
        hello = Hello(
            task=orders.attempt.task,
            attempt=orders.attempt.number,
            actor=self.name,
            env_build=task.spec.env.build,
        )
        weights = open_slot(orders.weights_url, orders.weights_key)
        watchdog, check_stop = self.watch(assignment)
        warn = partial(assignment.records.log, "warning")
        patience = 2 * self.settings.worker_timeout  # a dead learner is noticed well before that
        # Learners come and go at any address, so they show the coordinator's certificate.
        name = host_of(self.coordinator)
        with (
            closing(watchdog),
            open_channel(orders.learner_address, self.credentials, server_name=name) as channel,
            closing(Actor(task, check_stop, orders.device, assignment.records.log)) as actor,
        ):

            def follow_orders() -> None:
                actor.cores = max(assignment.orders.threads, 1)
                if assignment.abandoned:
                    channel.close()

            stream = ActorStream(actor, hello, weights, check_stop, warn, patience, watchdog.busy)
            assignment.on_change(follow_orders)
            stream.serve(channel, self.credentials)


class LearnerWorker(Worker):
    def __init__(self, name: str, host: str, coordinator: str, settings: Settings) -> None:
        super().__init__(name, host, coordinator, settings)
        self._server = UnrollServer(host, self.credentials)
        self.address = self._server.address

    def warm_up(self, env_id: str) -> None:
        import_module("torch._dynamo")  # or the first optimiser would, which takes seconds

    def train(self, assignment: Assignment) -> Ending:
        orders, task = assignment.orders, Task.of(assignment.order)
        stalled = False

        def while_waiting(seconds: float) -> None:
            nonlocal stalled
            assignment.check_stop()
            was_stalled, stalled = stalled, seconds >= self.settings.stall_notice
            if stalled and not was_stalled:
                message = f"no actor has sent the learner anything for {seconds:.0f} s"
                assignment.records.log("warning", message, waiting=True)

        trainer = self._trainer(assignment, task)
        if isinstance(trainer, TeamTrainer) and orders.rank:
            trainer.follow()
        slot = open_slot(orders.weights_url, orders.weights_key)
        warn, device, inference = partial(assignment.records.log, "warning"), trainer.device, None
        with ExitStack() as stack:
            publisher = stack.enter_context(closing(WeightPublisher(slot, assignment.records.log)))
            if offers_inference(task, device):
                inference = stack.enter_context(closing(InferenceServer(task, device, warn)))
            exchange = Exchange(task, publisher.publish, while_waiting, inference)
            assignment.on_change(lambda: exchange.set_roster(assignment.orders.roster))
            stack.enter_context(self._server.serving(orders.attempt.task, exchange, warn))
            return Learner(task, trainer, exchange, assignment.records, assignment.check_stop).run()

    def _trainer(self, assignment: Assignment, task: Task) -> Trainer:
        orders, records, stop = assignment.orders, assignment.records, assignment.check_stop
        if orders.learners <= 1:
            return Trainer(task, records, stop, device=orders.device, threads=orders.threads)
        team = DistributedGroup(
            Rendezvous(orders.weights_url, orders.weights_key, stop),
            orders.rank,
            orders.learners,
            host=self.host,
            check_stop=stop,
            patience=2 * self.settings.worker_timeout,
        )
        return TeamTrainer(
            task, records, stop, device=orders.device, threads=orders.threads, team=team
        )

"""A rank after a vLLM worker's first. It keeps its device from other workers, and may run vLLM on its node."""

from kvrelay.workers.parallel.mailbox import Lost, Mailbox
from kvrelay.workers.vllm.launch import group
from kvrelay.workers.vllm.launch.command import Launch
from kvrelay.workers.vllm.launch.lora_folders import LoraFolders
from kvrelay.workers.vllm.launch.process import VllmProcess
from kvrelay.workers.vllm.messages import PlaceLora, RemoveLora
from kvrelay.workers.vllm.rank import VllmRank


class VllmFollower(VllmRank):
    """The vLLM engine's `FollowerInterface`."""

    def run(self, address: str, host: str, secret: bytes) -> None:
        setup = self._setup
        mailbox = Mailbox(host, secret, setup.config.worker_timeout_s, group.decoder)
        process: VllmProcess | None = None
        loras: LoraFolders | None = None
        try:
            mailbox.connect(0, address)
            mailbox.send(group.Join(setup.shard.rank, mailbox.address, host, setup.gpu))
            while True:
                match message := mailbox.receive(group.LOOK_EVERY_S):
                    case Launch():
                        process = group.start_vllm(setup, message, host)
                        loras = LoraFolders(process.folder, setup.find_adapter, mailbox.send)
                    case group.Serving() if process:
                        process.mark_serving()
                    case PlaceLora() | RemoveLora() if loras:
                        loras.take(message)
                    case Lost():
                        return
                if process and (problem := process.problem()):
                    mailbox.send(group.Failed(host, problem))
        finally:
            mailbox.close()
            if loras:
                loras.close()
            if process:
                process.close()

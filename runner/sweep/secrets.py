from runner.common.secrets import Secrets as Secrets

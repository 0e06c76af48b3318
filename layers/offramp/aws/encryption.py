"""Encryption of customers' secrets with the stack's KMS key."""

import base64

from offramp.aws.clients import AwsClients
from offramp.aws.errors import translate_aws_errors


class SecretCipher:
    """The account is the encryption context, so a ciphertext copied to another account cannot be decrypted."""

    def __init__(self, clients: AwsClients, key_id: str) -> None:
        self._clients = clients
        self._key_id = key_id

    def encrypt_secret(self, secret: str, account: str) -> str:
        """Return the ciphertext of `secret` in base64."""
        with translate_aws_errors("Encrypt"):
            response = self._clients.kms.encrypt(
                KeyId=self._key_id, Plaintext=secret.encode(), EncryptionContext={"account": account}
            )
        return base64.b64encode(response["CiphertextBlob"]).decode()

    def decrypt_secret(self, encrypted_secret: str, account: str) -> str:
        with translate_aws_errors("Decrypt"):
            response = self._clients.kms.decrypt(
                KeyId=self._key_id,
                CiphertextBlob=base64.b64decode(encrypted_secret),
                EncryptionContext={"account": account},
            )
        return response["Plaintext"].decode()

"""A stand-in for the API server, as the choice of a route to the GPUs reads it."""


class Api:
    def __init__(self, **objects):
        self.objects = objects
        self.read = []

    async def list(self, kind, namespace, labels):
        self.read.append(kind)
        found = self.objects.get(kind, [])
        return [at for at in found if labels.items() <= at.get("metadata", {}).get("labels", {}).items()]

    async def get(self, kind, namespace, name):
        return next(
            (each for each in await self.list(kind, None, {}) if each["metadata"]["name"] == name), None
        )

    async def pages(self, kind):
        for each in await self.list(kind, None, {}):
            yield each

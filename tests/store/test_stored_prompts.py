from contextlib import ExitStack

import numpy as np

from oneshape.fs.folder import Folder
from oneshape.store.reader import Store
from oneshape.store.shard import Encoded, ShardWriter


def test_prompts_are_written_only_where_they_differ_from_the_keys(tmp_path):
    folder, shards = Folder(str(tmp_path)), []
    for number, batches in enumerate([[([1, 2], None), ([3], [3])], [([4], None), ([], None), ([5, 6], [9, 9])]]):
        with ExitStack() as cleanup:
            writer = ShardWriter(folder, number, cleanup)
            for keys, prompts in batches:
                encoded = Encoded(np.array(keys, np.int64), keys, {}, {}, [], set(), {}, prompts and np.array(prompts))
                writer.add(0, [1] * len(keys), encoded)
            shards.append(writer.finish())
    store = Store(folder, {"shards": shards})
    assert store.all_numbers("prompt").tolist() == [1, 2, 3, 4, 9, 9]
    assert store.all_numbers("key").tolist() == [1, 2, 3, 4, 5, 6]
    assert [path.name for path in tmp_path.glob("*prompt*")] == ["000001.prompt.npy"]

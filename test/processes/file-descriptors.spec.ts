import { beforeAll, describe, expect, it } from '@jest/globals';
import { expectRefusal, expectReplay } from '../support/apps.js';
import { send } from '../support/client.js';
import { files } from '../support/forms.js';
import { freePort, scratchFolder, startServer } from '../support/servers/process.js';

describe('an app with 64 file descriptors to spare', () => {
  let port: number;

  beforeAll(async () => {
    port = await freePort();
    const script = 'ulimit -n 1024 && exec "$0" build/test/processes/programs/uploads.js';
    const env = { PORT: String(port), FOLDER: scratchFolder(), SPARE_FILES: '64' };
    await startServer('sh', port, ['-c', script, process.execPath], { env });
  });

  it('compares a request with 1,500 files on disk', async () => {
    const first = await send(port, files(1500));
    expect(first.json).toEqual({ run: 1 });
    expectReplay(first, await send(port, files(1500)));
    expectRefusal(await send(port, files(1500, 'other')), 422, 'KEY_REUSED');
  });

  it('compares the files of 30 requests at once', async () => {
    const answers = await Promise.all(
      Array.from({ length: 30 }, (_, at) => send(port, { ...files(40), key: `many-${at}` })),
    );
    expect(answers.filter(({ status }) => status !== 201).length).toBe(0);
  });
});

// With no cache, Jest starts the smallest files last. These are small and take minutes, so the other workers would idle.
import Sequencer from '@jest/test-sequencer';

const SLOW = /(?:contract|ioredis)\.spec\.ts$/;

export default class SlowFirst extends Sequencer {
  /** @param {import('@jest/test-result').Test[]} tests */
  async sort(tests) {
    const sorted = await super.sort(tests);
    return sorted.sort((a, b) => Number(SLOW.test(b.path)) - Number(SLOW.test(a.path)));
  }
}

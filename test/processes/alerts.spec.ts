import { spawnSync } from 'node:child_process';
import { expect, it } from '@jest/globals';
import { describeWith } from '../support/tools.js';

describeWith(['promtool'], "the sample's alert rules", () => {
  it('fire on the first takeover, and on rejections and follow-ups that need a person', () => {
    const args = ['test', 'rules', 'test/processes/alerts.test.yml'];
    const { status, stderr } = spawnSync('promtool', args, { encoding: 'utf8' });
    expect({ status, stderr }).toEqual({ status: 0, stderr: '' });
  });
});

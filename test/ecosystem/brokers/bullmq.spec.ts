import { expect, it } from '@jest/globals';
import { IdempotentJob } from 'nestjs-idempotency/bullmq';
import { startContext } from '../../support/apps.js';
import { down, logged } from '../../support/tools.js';

const FailingCommit: MethodDecorator = (_target, _name, descriptor: PropertyDescriptor) => {
  descriptor.value = new Proxy(descriptor.value, {
    apply: (method, self, args) => method.apply(self, args).then(down),
  });
};

it('a decorator whose commit may fail is warned of above @IdempotentJob(), whose own wrapper is not', async () => {
  class Worker {
    @IdempotentJob({ key: 'id' }) async alone() {}
    @FailingCommit @IdempotentJob({ key: 'id' }) async wrapped() {}
  }
  await startContext({ providers: [Worker] });
  expect(logged('warn')).toEqual([expect.stringMatching(/wraps Worker\.wrapped/)]);
});

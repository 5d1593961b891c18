// Tests build many apps in one process, and all of them share the metadata on a class.
import { expect, it } from '@jest/globals';
import { Controller, Post, Scope } from '@nestjs/common';
import { MessagePattern } from '@nestjs/microservices';
import { Test } from '@nestjs/testing';
import { IdempotencyModule, Idempotent } from 'nestjs-idempotency';
import { expectReplay, startApp, startContext } from '../support/apps.js';
import { send } from '../support/client.js';
import { afterTest, logger } from '../support/tools.js';

const intercepted = (app) => app.useGlobalInterceptors({ intercept: (_, next) => next.handle() });

function things(scope = Scope.DEFAULT) {
  @Controller({ path: 'things', scope })
  @Idempotent()
  class Things {
    @Post() create() {
      return Math.random();
    }
  }
  return Things;
}

it.each([Scope.DEFAULT, Scope.REQUEST])(
  'two apps with different interceptors each claim once (scope %i)',
  async (scope) => {
    const controllers = [things(scope)];
    const apps = await Promise.all([
      startApp('Express', { controllers }),
      startApp('Express', { controllers, setUp: intercepted }),
    ]);
    for (const app of apps) expectReplay(await app.send(), await app.send());
  },
);

it('an app stays protected when its testing module makes another', async () => {
  const builder = Test.createTestingModule({
    imports: [IdempotencyModule.forRoot()],
    controllers: [things()],
  });
  const module = await builder.setLogger(logger).compile();
  const [first, second] = [module.createNestApplication(), module.createNestApplication()];
  afterTest(() => first.close());
  await first.listen(0, '127.0.0.1');
  await intercepted(second).init();
  const { port } = first.getHttpServer().address();
  expectReplay(await send(port), await send(port));
});

it("a subclass's message handler is protected after another app has served the base class", async () => {
  const Things = things();
  await startApp('Express', { controllers: [Things] });
  @Controller()
  class Both extends Things {
    @MessagePattern('pay') pay() {}
  }
  const { service } = await startContext({ controllers: [Both] });
  expect(service.handlers.map(({ name }) => name)).toContain('Both.pay');
});

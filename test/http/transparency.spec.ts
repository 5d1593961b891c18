import { describe, expect, it } from '@jest/globals';
import { Body, Controller, HttpException, Post } from '@nestjs/common';
import { Idempotent, SkipIdempotency } from 'nestjs-idempotency';
import { ADAPTERS, expectReplay, startApp } from '../support/apps.js';
import { eachServer } from '../support/stacks.js';

describe.each(ADAPTERS)('with Nest on %s', (adapter) => {
  it('a handler gets the parameters that it declares, however it is inherited or called', async () => {
    @Controller('base')
    class Base {
      @Post() @Idempotent() create(@Body() _body, ...rest): unknown {
        return rest;
      }
      @Post('direct') direct() {
        return this.create({}, 1, 2, 3);
      }
    }
    @Controller('rest')
    class Rest extends Base {
      @Post() override create(...all) {
        throw new HttpException({ count: all.length, run: Math.random() }, 402);
      }
    }
    @Controller('skipped')
    class Skipped extends Base {
      @Post() @SkipIdempotency() override create(_body, _a = 'a', b = 'b', ...rest) {
        return [typeof b, rest.length];
      }
    }
    const app = await startApp(adapter, { controllers: [Base, Rest, Skipped] });
    const post = (path) => app.send({ path, key: path, body: { any: 1 } });

    const declined = await post('/rest');
    expectReplay(declined, await post('/rest'));
    expect({
      base: (await post('/base')).json,
      direct: (await post('/base/direct')).json,
      rest: declined.json.count,
      skipped: (await post('/skipped')).json,
    }).toEqual({ base: [], direct: [1, 2, 3], rest: 1, skipped: ['string', 0] });
  });
});

eachServer(({ isFastify, isNest, route }) => {
  const own = { ownsResponse: true };
  it.each([
    ['a header value', ({ res }) => (res.header('x-name', 'a\nb'), {}), {}],
    ['a header in another script', ({ res }) => (res.header('x-name', '領収書'), {}), {}],
    ['a header name', ({ res }) => (res.header('x name', 'a'), {}), {}],
    ['a header under @Res()', ({ res }) => void res.header('x-name', 'a\nb').send({}), own],
    ['a raw header', ({ raw }) => void raw.writeHead(200, { 'x-name': 'a\nb' }).end(), own],
    ['a status', ({ raw }) => ((raw.statusCode = 42), {}), {}],
    ['a body for its type', ({ res }) => (res.header('content-type', 'text/csv'), {}), {}],
  ])('%s that is not valid is answered as it is with no key', async (_name, handle, spec) => {
    const app = await route(handle, spec);
    const [bare, keyed] = [await app.send({ key: null }), await app.send()];
    expect({ status: keyed.status, text: keyed.text }).toEqual({
      status: bare.status,
      text: bare.text,
    });
    expect((await app.send()).status).toBe(bare.status);
  });

  if (isFastify && isNest) {
    it('a handler that succeeded does not run again because its header was not valid', async () => {
      const app = await route(({ res }) => (res.header('x-name', 'a\nb'), {}));
      const statuses = [(await app.send()).status, (await app.send()).status];
      expect({ statuses, runs: app.runs }).toEqual({ statuses: [500, 500], runs: 1 });
    });
  }
});

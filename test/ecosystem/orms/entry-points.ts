import { Controller, Post, Req } from '@nestjs/common';
import { CurrentAttempt, Idempotent } from 'nestjs-idempotency';
import { ADAPTERS, decorateMethod, startApp, type AdapterName } from '../../support/apps.js';
import { startMessage, startMethod, type CallSpec } from '../../support/calls.js';

/** A route that is started and called as a method is. `call` rejects unless the status is 201. */
async function startCalledRoute(adapter: AdapterName, handle: (given) => unknown, spec: CallSpec) {
  const counter = { runs: 0 };

  @Controller()
  class Things {
    async create(@Req() req, @CurrentAttempt() attempt) {
      return handle({ req, attempt, run: ++counter.runs });
    }
  }
  decorateMethod(Things, 'create', [
    Post('things'),
    ...(spec.decorators ?? []),
    Idempotent(spec.options),
    ...(spec.innerDecorators ?? []),
  ]);
  const started = await startApp(adapter, { ...spec, controllers: [Things] });
  const call = async () => {
    const { status, text } = await started.send();
    if (status !== 201) throw new Error(`${status} ${text}`);
    return text;
  };
  return Object.assign(counter, started, { call });
}

export const ROUTES = ADAPTERS.map((adapter) => ({
  kind: `a route on ${adapter}`,
  start: (handle: (given) => unknown, spec: CallSpec) => startCalledRoute(adapter, handle, spec),
}));

export const METHOD = { kind: 'a method', start: startMethod };
export const MESSAGE = { kind: 'a message handler', start: startMessage };

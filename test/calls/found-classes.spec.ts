import { describe, expect, it, jest } from '@jest/globals';
import { ClassSerializerInterceptor, UseInterceptors } from '@nestjs/common';
import { Exclude, Expose, instanceToPlain, Transform, Type } from 'class-transformer';
import { jsonCodec, MemoryStore, v8Codec } from 'nestjs-idempotency';
import { startContext } from '../support/apps.js';
import { startMessage, startMethod } from '../support/calls.js';
import { failureOf, logged } from '../support/tools.js';
import { expectSameReplay, notKept, replay } from './replays.js';

const PAY = { process: 'pay' };

class User {
  id = 1;
  @Exclude() password = 'secret';
}

/** Declares another class each time. */
function declare(name: string) {
  const declared = { [name]: class {} }[name];
  Exclude()(declared.prototype, 'password');
  return declared;
}

describe('an excluded field stays hidden on the replay', () => {
  it('of a service call', async () => {
    const { replayed, log } = await replay({ users: [new User()] });
    expect({ shown: instanceToPlain(replayed), log }).toEqual({
      shown: { users: [{ id: 1 }] },
      log: [],
    });
  });

  it.each([
    ['a method', startMethod],
    ['a request message', startMessage],
  ])('of %s', async (_name, start) => {
    const decorators = [UseInterceptors(ClassSerializerInterceptor)];
    const app = await start(() => new User(), { options: PAY, decorators });
    const shown = [await app.call(), await app.call()].map((user) => instanceToPlain(user));
    expect({ shown, runs: app.runs }).toEqual({ shown: [{ id: 1 }, { id: 1 }], runs: 1 });
  });

  it('of a subclass that only inherits the decorator', async () => {
    class Admin extends User {
      level = 2;
    }
    expect(instanceToPlain((await replay(new Admin())).replayed)).toEqual({ id: 1, level: 2 });
  });
});

it("finds a class by any of class-transformer's decorators", async () => {
  class Exposed {
    @Expose({ name: 'b' }) a = 1;
  }
  class Transformed {
    @Transform(() => 0) a = 1;
  }
  class Typed {
    @Type(() => String) a = 1;
  }
  @Exclude()
  class Closed extends User {}
  await expectSameReplay([new Exposed(), new Transformed(), new Typed(), new Closed()]);
});

describe('a decorated class is not kept', () => {
  it('if a subclass with no decorator adds a method', async () => {
    class Owner extends User {
      greet() {}
    }
    expect(await replay(new Owner())).toEqual(notKept('Owner', 'result', 'type: Owner'));
  });

  it("if a subclass would gain its parent's class decorator, which is not inherited", async () => {
    @Expose()
    class Open {}
    class Child extends Open {}
    expect(await replay(new Child())).toEqual(notKept('Child', 'result'));
  });

  it('if it has #private fields', async () => {
    class Vault {
      readonly #pin = 1;
      @Expose() get pin() {
        return this.#pin;
      }
    }
    expect(await replay(new Vault())).toEqual(notKept('Vault', 'result', '#private'));
  });

  it('if another has its name, until it is listed', async () => {
    const [First, Second] = [declare('Twin'), declare('Twin')];
    const codec = jsonCodec({ classes: { Twin: First, OtherTwin: Second } });
    const [first, second] = await expectSameReplay([new First(), new Second()], { codec });
    expect([first instanceof First, second instanceof Second]).toEqual([true, true]);
    expect(await replay(new First())).toEqual(notKept('Twin', 'result', 'StoredName'));
  });

  it('if another is listed under its name', async () => {
    const codec = jsonCodec({ classes: { User: class Other {} } });
    expect(await replay(new User(), { codec })).toEqual(notKept('User', 'result'));
  });

  it('if a minifier named it, since the next build may give that name to another', async () => {
    expect(await replay(new (declare('n'))())).toEqual(notKept('n', 'result'));
  });

  it('under v8Codec, which stores no names', async () => {
    expect(await replay({ user: new User() }, { codec: v8Codec() })).toEqual(
      notKept('User', 'result.user', 'jsonCodec'),
    );
  });
});

describe('a stored instance is refused, and can still be inspected,', () => {
  async function outcomeAfter(value, options, change = () => {}) {
    const { service } = await startContext();
    await service.execute('key', () => value, options);
    change();
    return {
      code: (await failureOf(service.execute('key', () => 'ran again', PAY))).code,
      inspected: (await service.inspect('key', PAY))?.value,
      log: logged('error'),
    };
  }

  it('once a second class has its name', async () => {
    const value = Object.assign(new (declare('Late'))(), { id: 1 });
    expect(await outcomeAfter(value, PAY, () => void declare('Late'))).toEqual({
      code: 'IDEMPOTENCY_RECORD_UNREADABLE',
      inspected: { id: 1 },
      log: [expect.stringMatching(/"Late".*jsonCodec/)],
    });
  });

  it('once the call has lost its type', async () => {
    expect(await outcomeAfter(new User(), { ...PAY, type: User })).toEqual({
      code: 'IDEMPOTENCY_RECORD_UNREADABLE',
      inspected: { id: 1, password: 'secret' },
      log: [expect.stringContaining('Set type again')],
    });
  });
});

// These come last, since they empty Jest's module registry.
it('finds the class on an instance that has never stored it', async () => {
  const store = new MemoryStore();
  await replay(new User(), { store });

  jest.resetModules();
  const { createIdempotency } = await import('nestjs-idempotency/core');
  const fresh = await import('class-transformer');
  const FreshUser = class User {};
  fresh.Exclude()(FreshUser.prototype, 'password');
  const other = createIdempotency({ store, logger: { info() {}, warn() {}, error() {} } });
  const replayed = await other.execute<unknown>('key', () => 'ran again', PAY);
  await other.close();
  expect({
    isFresh: replayed instanceof FreshUser,
    shown: fresh.instanceToPlain(replayed),
  }).toEqual({
    isFresh: true,
    shown: { id: 1 },
  });
});

describe('a class is not taken for plain data if class-transformer is out of sight', () => {
  it('with the rest of the bundle', async () => {
    jest.resetModules();
    expect(await replay(new (declare('Bundled'))())).toEqual(notKept('Bundled', 'result'));
  });

  it('alone, and a field has a decorator', async () => {
    class Hidden {
      @Exclude() password: string = 'secret';
    }
    jest.resetModules();
    const { createIdempotency } = await import('nestjs-idempotency/core');
    const other = createIdempotency({ logger: { info() {}, warn() {}, error() {} } });
    await other.execute('key', () => new Hidden(), PAY);
    const { code } = await failureOf(other.execute('key', () => 'ran again', PAY));
    await other.close();
    expect(code).toBe('IDEMPOTENCY_RESULT_UNAVAILABLE');
  });
});

import type { EntityManager } from '@mikro-orm/postgresql';
import { expect, it } from '@jest/globals';
import type { Attempt } from 'nestjs-idempotency';
import { Effect, mikroOrmLibrary } from './libraries/mikro-orm.js';
import { startPostgresServer } from '../../support/databases/postgres/server.js';
import { describeLibrary, useServer } from '../../support/databases/suites.js';
import { describeWith, failureOf } from '../../support/tools.js';

const transactional = { process: 'default', transactional: true };

describeWith(['postgres'], 'on PostgreSQL', () => {
  const server = useServer(startPostgresServer);

  describeLibrary(mikroOrmLibrary, server, (rig) => {
    it('flushes entities that were only persisted, so that the record holds their ids', async () => {
      const { service } = await rig.startApp();
      const persist = ({ tx }: Attempt<EntityManager>) => {
        const effect = new Effect('payment');
        tx.persist(effect);
        return effect;
      };
      const options = { ...transactional, type: Effect };
      const first = await service.execute('key', persist, options);
      const retry = await service.execute('key', persist, options);
      const { rows } = await server().pool.query('SELECT id, name FROM effects');
      expect({ first: [{ ...first }], retry: [{ ...retry }] }).toEqual({
        first: rows,
        retry: rows,
      });
    });

    it('frees the key if an entity that was only persisted cannot be written', async () => {
      const { service } = await rig.startApp();
      const persist = ({ tx }: Attempt<EntityManager>) => void tx.persist(new Effect('\0'));
      await failureOf(service.run('key', persist, transactional));
      expect({ entry: await service.inspect('key'), effects: await server().effects() }).toEqual({
        entry: undefined,
        effects: [],
      });
    });
  });
});

import mysql from 'mysql2';
import { DataSource, type EntityManager } from 'typeorm';
import type { Library } from '../database.js';
import { Effect, managerClient } from '../postgres/typeorm.js';
import { checkedOutOf } from './mysql2.js';

export const typeOrmLibrary: Library<EntityManager> = {
  name: "TypeORM's manager",
  hasSavepoints: true,
  async connect(url, poolSize) {
    const db = new DataSource({ type: 'mysql', url, driver: mysql, poolSize, entities: [Effect] });
    return managerClient(await db.initialize(), () => checkedOutOf(Reflect.get(db.driver, 'pool')));
  },
};

import mongoose, { type ClientSession } from 'mongoose';
import { withMongoose } from '../../../../docs/snippets/mongodb.js';
import type { Library } from '../../../support/databases/database.js';
import { countCheckedOut, noSavepoints } from '../../../support/databases/mongodb/driver.js';

export const mongooseLibrary: Library<ClientSession> = {
  name: 'Mongoose',
  hasSavepoints: false,
  async connect(url, maxPoolSize) {
    const connection = await mongoose.createConnection(url, { maxPoolSize }).asPromise();
    const Effect = connection.model('Effect', new mongoose.Schema({ name: String }), 'effects');
    await Effect.init();
    return {
      options: await withMongoose(connection),
      nonTransactions: { connection, model: Effect, session: await connection.startSession() },
      transaction: (work) => connection.transaction(work),
      savepoint: noSavepoints,
      insert: (session, name) => new Effect({ name }).save({ session }),
      execute: (session, command) => connection.db!.command(JSON.parse(command), { session }),
      checkedOut: countCheckedOut(connection.getClient()),
      close: () => connection.close(),
    };
  },
};

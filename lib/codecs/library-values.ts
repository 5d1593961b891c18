// Values of well-known libraries, each saved and restored by its library's own functions. That keeps
// a record readable after an upgrade changes the library's private fields.
import { classNameOf } from './instances.js';
import { findLoaded, requireEsModule, type EsModule } from './modules.js';

interface LibraryValue {
  /** Undefined if the instance is not one of these, or could not be restored. */
  save(instance: object): unknown;
  /** Undefined if this process lacks the library. */
  restore(saved: never): object | undefined;
}

/** `parserOf` gives the function that reads a decimal's text, in one copy of the library. */
function decimal<Exports>(
  commonJs: RegExp,
  esModule: EsModule,
  parserOf: (exports: Exports) => (text: string) => object,
): LibraryValue {
  const parsers = (): ((text: string) => object)[] => {
    const loaded = findLoaded<Exports>(commonJs);
    return (loaded.length > 0 ? loaded : requireEsModule<Exports>(esModule)).map(parserOf);
  };
  return {
    save(instance): unknown {
      if (!classNameOf(instance).startsWith('Decimal')) return undefined;
      const prototype: unknown = Object.getPrototypeOf(instance);
      const isOurs = parsers().some((parse) => Object.getPrototypeOf(parse('0')) === prototype);
      return isOurs ? (instance as { toJSON(): string }).toJSON() : undefined;
    },
    restore: (text: string) => parsers()[0]?.(text),
  };
}

interface DecimalJs {
  Decimal: new (text: string) => object;
}

const decimalJsParser =
  ({ Decimal }: DecimalJs) =>
  (text: string): object =>
    new Decimal(text);

interface Bson {
  BSONValue?: abstract new () => object;
  EJSON: Record<'serialize' | 'deserialize', (value: object, options: object) => object>;
}

const BSON = /\/bson\/lib\/bson\.cjs$/;
const BSON_VERSION = Symbol.for('@@mdb.bson.version');
const EXACT = { relaxed: false };

/** An app may have two major versions, and a driver refuses the values of the other. */
const bson: LibraryValue = {
  save(instance): unknown {
    if (!(BSON_VERSION in instance)) return undefined;
    const copy = findLoaded<Bson>(BSON).find(
      ({ BSONValue }) => BSONValue && instance instanceof BSONValue,
    );
    return copy && [instance[BSON_VERSION], copy.EJSON.serialize(instance, EXACT)];
  },
  restore([version, json]: [number, object]): object | undefined {
    const copies = findLoaded<Bson>(BSON);
    const same = copies.find(
      ({ BSONValue }) => Reflect.get(Object(BSONValue?.prototype), BSON_VERSION) === version,
    );
    return (same ?? copies[0])?.EJSON.deserialize(json, EXACT);
  },
};

interface MongooseModel {
  readonly modelName?: string;
  readonly db: { readonly name?: string };
  hydrate(fields: object, projection: string[], options: object): object;
}

interface MongooseDocument {
  readonly constructor?: MongooseModel;
  readonly $isNew: boolean;
  $isModified(): boolean;
  toObject(options: object): object;
}

interface Mongoose {
  connections?: { name?: string; models: Partial<Record<string, MongooseModel>> }[];
}

const MONGOOSE = /\/mongoose\/lib\/index\.js$/;
const AS_STORED = {
  transform: false,
  virtuals: false,
  getters: false,
  minimize: false,
  depopulate: false,
  flattenMaps: true,
  flattenObjectIds: false,
};

/** By its database too, so that a replayed document is never saved to another tenant's. */
function findModel(database: string | undefined, name: string): MongooseModel | undefined {
  const models = findLoaded<Mongoose>(MONGOOSE)
    .flatMap(({ connections = [] }) => connections)
    .flatMap((connection) => (connection.name === database && connection.models[name]) || []);
  return new Set(models).size === 1 ? models[0] : undefined;
}

const mongoose: LibraryValue = {
  save(instance): unknown {
    const document = instance as unknown as MongooseDocument;
    const model = document.constructor;
    if (!model?.modelName || findModel(model.db.name, model.modelName) !== model) return undefined;
    // A restored document counts as saved, so saving it would lose these changes.
    if (document.$isNew || document.$isModified()) return undefined;
    return [model.db.name, model.modelName, document.toObject(AS_STORED)];
  },
  // With a projection, a field that the query left out does not get its default.
  restore: ([database, name, fields]: [string | undefined, string, object]) =>
    findModel(database, name)?.hydrate(fields, Object.keys(fields), {
      hydratedPopulatedDocs: true,
    }),
};

interface NatsHeaders {
  MsgHdrsImpl: (new () => { toRecord(): object }) & { fromRecord(record: object): object };
}

const NATS_HEADERS = /\/(?:nats-core\/lib|nats-base-client)\/headers\.js$/;

const natsHeaders: LibraryValue = {
  save(instance): unknown {
    if (classNameOf(instance) !== 'MsgHdrsImpl') return undefined;
    const isOurs = findLoaded<NatsHeaders>(NATS_HEADERS).some(
      ({ MsgHdrsImpl }) => instance instanceof MsgHdrsImpl,
    );
    return isOurs ? (instance as { toRecord(): object }).toRecord() : undefined;
  },
  restore: (record: object) =>
    findLoaded<NatsHeaders>(NATS_HEADERS)[0]?.MsgHdrsImpl.fromRecord(record),
};

/** The names are stored in records. */
export const LIBRARY_VALUES: ReadonlyMap<string, LibraryValue> = new Map(
  Object.entries({
    'Prisma.Decimal': decimal(
      /\/@prisma\/(?:client-runtime-utils\/dist\/index|client\/runtime\/library)\.js$/,
      {
        packages: ['@prisma/client/runtime/client', '@prisma/client-runtime-utils'],
        file: 'index.mjs',
      },
      decimalJsParser,
    ),
    'Stripe.Decimal': decimal<{ Decimal: { from(text: string): object } }>(
      /\/stripe\/cjs\/Decimal\.js$/,
      { packages: ['stripe'], file: '../esm/Decimal.js' },
      ({ Decimal }) =>
        (text) =>
          Decimal.from(text),
    ),
    BSON: bson,
    'Mongoose.Document': mongoose,
    'NATS.Headers': natsHeaders,
  }),
);

export function saveLibraryValue(instance: object): { name: string; saved: unknown } | undefined {
  for (const [name, library] of LIBRARY_VALUES) {
    const saved = library.save(instance);
    if (saved !== undefined) return { name, saved };
  }
  return undefined;
}

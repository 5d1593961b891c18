// Checked against Nest 10.0, 10.4, 11.2 and 12.6. A handler's context says less of a message than its server knows.
import type { ModulesContainer } from '@nestjs/core';
import { reviveByName } from '../../codecs/classes.js';
import type { MessageRetryQueue } from '../../engine/message-retry-queue.js';
import {
  queueEvents,
  type ConsumerConfig,
  type ConsumerOptions,
  type SubjectQueue,
} from '../../messaging/transports/jetstream.js';
import {
  allowSettingAside,
  handleKafkaEvent,
  rememberRawRecord,
  type Fetched,
  type KafkaConsumer,
  type KafkaRecord,
} from '../../messaging/transports/kafka.js';
import {
  expectManualAck,
  type Channel,
  type QueueOptions,
} from '../../messaging/transports/rabbitmq.js';

/** Nest links the handlers of one event. */
interface HandlerChain {
  readonly next?: HandlerChain;
}

interface RpcServer {
  readonly transportId?: unknown;
  /** Nest 12 has it, for a server that is closing. */
  waitForHandlersInFlight?(...args: unknown[]): Promise<void>;
  getHandlerByPattern(pattern: string): HandlerChain | null;
  handleEvent(pattern: string, packet: unknown, context: object, ...rest: unknown[]): unknown;
  /** Nest 12's TCP server has it, and passes only some of its events to `handleEvent`. */
  dispatchMessage?(
    socket: unknown,
    packet: { id?: unknown },
    pattern: string,
    context: object,
  ): unknown;
}

interface RabbitServer extends RpcServer {
  readonly noAck?: boolean;
  readonly queueOptions?: QueueOptions;
  handleMessage(this: RabbitServer, message: object | null, channel: Channel): unknown;
}

interface KafkaServer extends RpcServer {
  readonly parser: { parse(record: KafkaRecord): KafkaRecord };
  readonly consumer: KafkaConsumer;
  handleMessage(fetched: Fetched): Promise<unknown>;
}

interface JetStreamServer {
  readonly logger: { error(error: unknown): void };
  readonly options: { readonly consumerOptions?: ConsumerOptions };
  readonly nc: { jetstream: (options: unknown) => JetStreamClient };
  getHandlers(): Map<
    string,
    Parameters<typeof queueEvents>[0] & HandlerChain & { isEventHandler?: boolean }
  >;
  listen(...args: unknown[]): unknown;
  bindEventHandlers(): Promise<void>;
  close(): Promise<void>;
}

interface JetStreamClient {
  subscribe(subject: string, options: unknown): Promise<{ info?: { config?: ConsumerConfig } }>;
}

const JETSTREAM = 'Symbol(NATS_JETSTREAM_TRANSPORT)';

const watched = new WeakSet<object>();
const emitted = new WeakSet<object>();

/** Whether the message with this context is an event, as one for a `@MessagePattern()` handler can be. */
export function wasEmitted(transportContext: unknown): boolean {
  return emitted.has(transportContext as object);
}

/** Patches each microservice server, so that the library learns how its messages are acknowledged. */
export async function watchServers(
  modules: ModulesContainer,
  retryQueue: MessageRetryQueue,
): Promise<void> {
  const nest = await import('@nestjs/microservices');
  // A server unwraps a reply of one of these classes, so a replay must have the class too.
  reviveByName([nest.RmqRecord, nest.NatsRecord, nest.MqttRecord]);
  const { ServerKafka, ServerMqtt, ServerNats, ServerRedis, ServerRMQ, ServerTCP } = nest;
  const builtIn = [ServerKafka, ServerMqtt, ServerNats, ServerRedis, ServerRMQ, ServerTCP];
  const onServer = (server: unknown): void => {
    if (!markWatched(server as object)) return;
    if (String((server as RpcServer).transportId) === JETSTREAM) {
      watchJetStream(server as JetStreamServer);
    }
    if (!builtIn.some((kind) => server instanceof kind)) return;
    watchEmitted(server as RpcServer);
    if (server instanceof ServerRMQ) watchRabbit(ServerRMQ.prototype as unknown as RabbitServer);
    if (server instanceof ServerKafka) watchKafka(server as unknown as KafkaServer);
  };
  (modules as Partial<ModulesContainer>).getRpcTargetRegistry?.().subscribe((server) => {
    onServer(server);
    stopHoldingOnClose(server as RpcServer, retryQueue);
  });

  // Only from 11.1.4 on does @nestjs/microservices list its servers, so each is also met as it gets its handlers.
  const { prototype } = nest.Server;
  if (!markWatched(prototype)) return;
  const addHandler = Reflect.get(prototype, 'addHandler');
  prototype.addHandler = function (...args): void {
    onServer(this);
    addHandler.apply(this, args);
  };
}

/** A plain microservice closes its server before any shutdown hook runs. */
function stopHoldingOnClose(server: RpcServer, retryQueue: MessageRetryQueue): void {
  const wait = server.waitForHandlersInFlight?.bind(server);
  if (wait) {
    server.waitForHandlersInFlight = (...args): Promise<void> =>
      retryQueue.stopHoldingUntil(wait(...args));
  }
}

/** Notes which messages are events, for `wasEmitted`. */
function watchEmitted(server: RpcServer): void {
  const handleEvent = server.handleEvent.bind(server);
  server.handleEvent = (pattern, packet, context, ...rest): unknown => {
    if (Object(context) === context) emitted.add(context);
    return handleEvent(pattern, packet, context, ...rest);
  };
  const dispatchMessage = server.dispatchMessage?.bind(server);
  if (!dispatchMessage) return;
  server.dispatchMessage = (socket, packet, pattern, context): unknown => {
    if (packet.id === undefined) emitted.add(context);
    return dispatchMessage(socket, packet, pattern, context);
  };
}

/** On the class, since a subclass may pass it a changed copy of the message. */
function watchRabbit(prototype: RabbitServer): void {
  if (!markWatched(prototype)) return;
  const handleMessage = Reflect.get(prototype, 'handleMessage');
  prototype.handleMessage = function (message, channel): unknown {
    // As amqplib reads it. Nest's default does not replace `noAck: undefined`.
    if (message && !this.noAck) {
      expectManualAck(message, channel, {
        queueOptions: this.queueOptions,
        countHandlers: (pattern) => countHandlers(this.getHandlerByPattern(pattern)),
      });
    }
    return handleMessage.call(this, message, channel);
  };
}

function watchKafka(server: KafkaServer): void {
  const { parser } = server;
  const parse = parser.parse.bind(parser);
  parser.parse = (record): KafkaRecord => {
    const decoded = parse(record);
    rememberRawRecord(decoded, record);
    return decoded;
  };
  const handleEvent = server.handleEvent.bind(server);
  server.handleEvent = (pattern, packet, context, ...rest): unknown =>
    handleKafkaEvent(
      context,
      countHandlers(server.getHandlerByPattern(pattern)),
      async () => await handleEvent(pattern, packet, context, ...rest),
    );
  server.handleMessage = allowSettingAside(
    server.handleMessage.bind(server),
    () => server.consumer,
  );
}

/** The server calls its handlers directly, and has them all once it starts to listen. */
function watchJetStream(server: JetStreamServer): void {
  const [listen, close] = [server.listen.bind(server), server.close.bind(server)];
  const queues: SubjectQueue[] = [];
  const configs = collectConfigs(server);
  server.listen = (...args): unknown => {
    for (const queue of queues) queue.isClosed = false;
    const handlers = server.getHandlers();
    for (const [subject, handler] of handlers) {
      if (!handler.isEventHandler || watched.has(handler)) continue;
      const { receive, queue } = queueEvents(
        handler,
        countHandlers(handler),
        (error) => server.logger.error(error),
        () => configs.get(subject),
        server.options.consumerOptions,
      );
      queues.push(queue);
      watched.add(receive);
      handlers.set(subject, Object.assign(receive, handler));
    }
    return listen(...args);
  };
  server.close = async (): Promise<void> => {
    const disconnected = close();
    await Promise.all(queues.map((queue) => queue.close(disconnected)));
    return disconnected;
  };
}

/** The server keeps its subscriptions to itself, so each subject's consumer is noted as it subscribes. */
function collectConfigs(server: JetStreamServer): Map<string, ConsumerConfig | undefined> {
  const configs = new Map<string, ConsumerConfig | undefined>();
  const bindEventHandlers = server.bindEventHandlers.bind(server);
  server.bindEventHandlers = (): Promise<void> => {
    const { nc } = server;
    const { jetstream } = nc;
    nc.jetstream = (options): JetStreamClient => {
      const client = jetstream.call(nc, options);
      const subscribe = client.subscribe.bind(client);
      client.subscribe = async (subject, consumer): ReturnType<typeof subscribe> => {
        const subscription = await subscribe(subject, consumer);
        configs.set(subject, subscription.info?.config);
        return subscription;
      };
      return client;
    };
    return bindEventHandlers().finally(() => (nc.jetstream = jetstream));
  };
  return configs;
}

/** Returns false if it was watched already. */
function markWatched(target: object): boolean {
  return !watched.has(target) && Boolean(watched.add(target));
}

function countHandlers(chain: HandlerChain | null | undefined): number {
  return chain ? 1 + countHandlers(chain.next) : 0;
}
